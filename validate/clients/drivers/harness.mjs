// Shared code of the web clients' drivers, which run in Node.

import { readFileSync } from "node:fs";
import { join } from "node:path";
import { pathToFileURL } from "node:url";

export const SAMPLE_RATE = 16000;
// The files come from write_wav, whose header has a fixed length.
const HEADER_BYTES = 44;

// The package is in the user's project or environment, where a bare import would not find it.
export function importFrom(request, file) {
  return import(pathToFileURL(join(request.package, file)));
}

export async function runDriver(load) {
  const [request, ...files] = process.argv.slice(2);
  let exitCode = 0;
  try {
    const transcribe = await load(JSON.parse(request));
    for (const file of files) {
      const pcm = new Int16Array(Uint8Array.from(readFileSync(file).subarray(HEADER_BYTES)).buffer);
      const samples = Float32Array.from(pcm, (value) => value / 32768);
      const startTime = performance.now();
      const result = await transcribe(samples);
      console.log(JSON.stringify({ ...result, seconds: (performance.now() - startTime) / 1000 }));
    }
  } catch (error) {
    console.error(String(error));
    exitCode = 1;
  }
  // A client's idle workers could keep the process alive.
  process.stdout.write("", () => process.exit(exitCode));
}
