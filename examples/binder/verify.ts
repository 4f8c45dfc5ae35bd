// Verifies kvseal's binders with nothing but the binder keys. Whoever holds those can also make
// binders, so keep them on servers. runtime/kvseal/core/binder.py gives the format.
//
//   kvseal keys binder keyring.json > binder-keys.json
//   node verify.ts binder-keys.json < binders.txt        (Node 24; one binder a line)

import { createHmac, timingSafeEqual } from "node:crypto";
import { readFileSync } from "node:fs";

export interface Binder {
  v: 1;
  k: string; // key id
  t: string; // tenant label
  m: string; // model
  w: string; // weights hash
  d: string; // revision
  r: string; // region
  s: string | null; // session digest
  b: string; // boundary digest
  id: string; // stream
  n: number; // step
  exp: number; // seconds since 1970
}

/** The binder's fields, or null if it is not authentic or has expired. */
export function verify(text: string, keys: Map<string, Buffer>, now = Date.now() / 1000) {
  const bytes = Buffer.from(text, "base64url");
  if (text.length > 4096 || bytes.toString("base64url") !== text) return null;
  const [payload, tag] = [bytes.subarray(0, -16), bytes.subarray(-16)];
  const unverified = parse(payload);
  const key = unverified?.v === 1 && keys.get(unverified.k);
  if (!key) return null;
  const expected = createHmac("sha256", key).update(payload).digest().subarray(0, 16);
  return timingSafeEqual(tag, expected) && now < unverified.exp ? unverified : null;
}

function parse(payload: Buffer): Binder | null {
  try {
    return JSON.parse(payload.toString());
  } catch {
    return null;
  }
}

if (import.meta.main) {
  const given: Record<string, string> = JSON.parse(readFileSync(process.argv[2], "utf8"));
  const keys = new Map(Object.entries(given).map(([id, key]) => [id, Buffer.from(key, "base64")]));
  for (const line of readFileSync(0, "utf8").replace(/\r?\n$/, "").split(/\r?\n/)) {
    const binder = verify(line, keys);
    console.log(JSON.stringify(binder));
    if (!binder) process.exitCode = 1;
  }
}
