"""The registry that holds kvseal's image, through the OCI distribution API."""

import hashlib
import json
import urllib.parse
import urllib.request

INDEX = "application/vnd.oci.image.index.v1+json"
MANIFEST = "application/vnd.oci.image.manifest.v1+json"
# Which of these a push leaves depends on the builder.
ACCEPTED = (
    INDEX,
    MANIFEST,
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)


class Registry:
    """Its methods name an image as `repository:tag`, with no host."""

    def __init__(self, image):
        self.host, _, self._source = image.partition("/")

    def push_variant(self, target, mark):
        """Push an image with kvseal's layers, as makers do: behind an index. Return its digest."""
        (theirs, their_tag), (ours, tag) = self._source.split(":"), target.split(":")
        manifest = json.loads(self._get(theirs, their_tag))
        if "manifests" in manifest:
            manifest = json.loads(self._get(theirs, manifest["manifests"][0]["digest"]))
        self._share(manifest["layers"], theirs, ours)
        config = json.loads(self._call("GET", f"{theirs}/blobs/{manifest['config']['digest']}")[0])
        config["config"]["Labels"] = {"mark": mark}
        data = json.dumps(config).encode()
        upload = self._call("POST", f"{ours}/blobs/uploads/")[1]["Location"]
        self._call("PUT", f"{upload}&digest={_described(data)['digest']}", data)
        manifest["config"] |= _described(data)

        data, kind = json.dumps(manifest).encode(), manifest.get("mediaType", MANIFEST)
        self._put(ours, _described(data)["digest"], data, kind)
        platform = {key: config[key] for key in ("os", "architecture")}
        entry = {"mediaType": kind, "platform": platform} | _described(data)
        index = {"schemaVersion": 2, "mediaType": INDEX, "manifests": [entry]}
        # As with `docker pull` and `push`, the same image gets another digest under another name.
        index["annotations"] = {"org.opencontainers.image.ref.name": target}
        self._put(ours, tag, json.dumps(index).encode(), INDEX)
        return _described(self._get(ours, tag))["digest"]

    def push_copy(self, source, target):
        """Copy a variant byte for byte, as `skopeo copy --all` does."""
        (theirs, their_tag), (ours, tag) = source.split(":"), target.split(":")
        index = self._get(theirs, their_tag)
        (entry,) = json.loads(index)["manifests"]
        manifest = self._get(theirs, entry["digest"])
        self._share([json.loads(manifest)["config"], *json.loads(manifest)["layers"]], theirs, ours)
        self._put(ours, entry["digest"], manifest, entry["mediaType"])
        self._put(ours, tag, index, INDEX)

    def _get(self, repository, reference):
        return self._call("GET", f"{repository}/manifests/{reference}")[0]

    def _put(self, repository, reference, document, kind):
        self._call("PUT", f"{repository}/manifests/{reference}", document, kind)

    def _share(self, blobs, source, target):
        for blob in blobs:
            self._call("POST", f"{target}/blobs/uploads/?mount={blob['digest']}&from={source}")

    def _call(self, method, path, body=None, kind="application/octet-stream"):
        url = urllib.parse.urljoin(f"http://{self.host}/v2/", path)
        headers = {"Accept": ", ".join(ACCEPTED), "Content-Type": kind}
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(urllib.request.Request(url, body, headers, method=method)) as reply:
            return reply.read(), reply.headers


def _described(data):
    return {"digest": f"sha256:{hashlib.sha256(data).hexdigest()}", "size": len(data)}
