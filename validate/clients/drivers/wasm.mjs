// Moonshine's SDK for the web, which has the reduced operators of its Android and iOS builds.

import { readdirSync, readFileSync } from "node:fs";
import os from "node:os";
import { join } from "node:path";
import { importFrom, SAMPLE_RATE, runDriver } from "./harness.mjs";

// It has no thread count setting, and reads the core count from both `navigator` and `os`.
function overrideCoreCount(count) {
  const [core] = os.cpus();
  os.cpus = () => Array(count).fill(core);
  Object.defineProperty(globalThis, "navigator", { value: { hardwareConcurrency: count } });
}

await runDriver(async (request) => {
  overrideCoreCount(request.threads);
  const sdk = await importFrom(request, "dist/index.js");
  const files = readdirSync(request.folder)
    .filter((name) => /\.(ort|bin)$|^streaming_config/.test(name))
    .map((name) => [name, readFileSync(join(request.folder, name))]);
  const transcriber = await sdk.Transcriber.load({
    files: Object.fromEntries(files),
    modelArch: sdk.stringToModelArch(request.size),
    options: {
      max_tokens_per_second: String(request.tokens_per_second),
      word_timestamps: String(request.word_times),
      ...(request.whole ? { vad_threshold: "0" } : {}),
      ...Object.fromEntries(request.options),
    },
  });

  function runStreaming(samples) {
    const stream = transcriber.createStream();
    stream.start();
    for (let start = 0; start < samples.length; start += SAMPLE_RATE / 2) {
      stream.addAudio(samples.subarray(start, start + SAMPLE_RATE / 2), SAMPLE_RATE);
      // By default it updates less often for a slower model, which would hide that model's cost.
      stream.transcribe(sdk.TranscribeFlags.ForceUpdate);
    }
    stream.stop();
    const transcript = stream.transcribe();
    stream.close();
    return transcript;
  }

  return (samples) => {
    const { lines } = request.live
      ? runStreaming(samples)
      : transcriber.transcribe(samples, { sampleRate: SAMPLE_RATE });
    return {
      text: lines.map((line) => line.text).join(" "),
      words: lines.flatMap((line) => line.words.map((word) => [word.text, word.start, word.end])),
    };
  };
});
