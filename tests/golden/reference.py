"""The formats that kvseal.core describes, implemented again. It imports nothing from kvseal."""

import base64
import hashlib
import hmac
import json
import string

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

WHO = ("tenant", "user", "session", "agent", "cache_salt")
WHAT = ("model", "weights", "tokenizer", "revision", "region", "zone")
POLICY = {"enabled": True, "scope": "Tenant", "scrub": "Deferred", "batching": "Shared"}
POLICY |= {"max_write_rate": None, "tenants": {}}
TENANT = {"blocked": False, "cache": True, "scope": "Tenant", "generation": 0}


def utf8(text):
    return text.encode("utf-8", "surrogatepass")


def u64(number):
    return number.to_bytes(8, "big")


def encode(*fields):
    encoded = b""
    for field in fields:
        match field:
            case str():
                kind, data = b"s", utf8(field)
            case bytes():
                kind, data = b"b", field
            case int():
                kind, data = b"i", str(field).encode()
            case None:
                kind, data = b"n", b""
        encoded += kind + len(data).to_bytes(4, "big") + data
    return encoded


def mac(key, message):
    return hmac.digest(key, message, "sha256")


def derive(secret, *purpose):
    """RFC 5869, for one block of output."""
    return mac(mac(bytes(32), secret), encode("kvseal/1", *purpose) + b"\x01")


def escape(text):
    kept = (string.ascii_letters + string.digits + "._~-").encode()
    return "".join(chr(byte) if byte in kept else f"%{byte:02X}" for byte in utf8(text))


def policy_digest(text):
    def changed(given, usual):
        return {name: given[name] for name in usual if given.get(name, usual[name]) != usual[name]}

    given = json.loads(text)
    always = {"version": 1, "ttl": 600, "epoch": 900, "generation": 0}
    canonical = always | changed(given, always | POLICY)
    for name, own in canonical.get("tenants", {}).items():
        canonical["tenants"][name] = changed(own, TENANT)
    return hashlib.sha256(json.dumps(canonical, sort_keys=True).encode()).digest()[:8].hex()


def tensor(payload):
    """The dtype's name, the shape and the elements."""
    assert payload[0] == 1
    end = 32 + 8 * int.from_bytes(payload[24:32], "big")
    shape = [int.from_bytes(payload[at : at + 8], "big") for at in range(32, end, 8)]
    return payload[1:24].rstrip(b"\0").decode(), shape, payload[end + -end % 16 :]


class Entry:
    """Everything that follows from a keyring, a boundary, a prompt and a time."""

    def __init__(self, keyring, boundary, *, prefix, epoch, generation, now, tokens, step, extra):
        ring = json.loads(keyring)
        keys = filter(None, [ring["current"], ring.get("next"), *ring.get("previous", [])])
        self.secrets = {bytes.fromhex(k["id"]): base64.b64decode(k["secret"]) for k in keys}
        self.current = bytes.fromhex(ring["current"]["id"])
        self.identity = base64.b64decode(ring["identity"])
        self.now, self.epoch = now, epoch

        who, what = ([boundary.get(name) for name in names] for names in (WHO, WHAT))
        self.label = self.hash("tenant-label", boundary["tenant"])[:8]
        self.boundary = self.hash("boundary", *who, *what)[:16]
        self.phase = int.from_bytes(self.hash("phase", self.boundary.hex())[:8], "big") % epoch
        self.bucket = (now + self.phase) // epoch
        packed = b"".join(token.to_bytes(8, "little", signed=True) for token in tokens)
        self.prompt = mac(derive(self.identity, "prompt"), packed)

        when = self.label + u64(generation) + u64(self.bucket) + self.boundary
        body = b"\x01" + when
        self.salt = (body + self.hash("salt", boundary["revision"], body)[:16]).hex()

        whose = (self.label.hex(), generation, self.bucket, self.boundary.hex())
        self.address = self.hash("entry", 1, prefix, *whose, *what, self.prompt, step, extra)
        start = f"{escape(prefix)}:{escape(boundary['revision'])}"
        self.store_key = f"kv:{start}:{self.label.hex()}:{generation}:{self.address.hex()}"
        self.counter_key = f"kvhits:{escape(prefix)}:{self.label.hex()}:{now // epoch}"

        self.region = self.hash("region", boundary["region"])[:16]
        self.modelhash = self.hash("modelhash", boundary["weights"], boundary["tokenizer"])[:16]
        self.fields = when + self.region + self.modelhash + self.address

    def hash(self, purpose, *fields):
        return mac(derive(self.identity, purpose), encode(*fields))

    def tenant_key(self, key_id, purpose):
        return derive(self.secrets[key_id], purpose, self.label)

    def seal(self, payload, seed):
        header = b"KVS\x01" + self.current + seed + u64(self.now + self.epoch) + self.fields
        header += mac(self.tenant_key(self.current, "header"), header)
        cipher = AESGCM(mac(self.tenant_key(self.current, "payload"), seed))
        return header + cipher.encrypt(bytes(12), payload, header + self.store_key.encode())

    def open(self, value):
        key_id, seed = value[4:12], value[12:44]
        assert value[:4] == b"KVS\x01"
        assert value[156:188] == mac(self.tenant_key(key_id, "header"), value[:156])
        assert value[52:156] == self.fields
        assert self.now < int.from_bytes(value[44:52], "big")
        cipher = AESGCM(mac(self.tenant_key(key_id, "payload"), seed))
        return cipher.decrypt(bytes(12), value[188:], value[:188] + self.store_key.encode())
