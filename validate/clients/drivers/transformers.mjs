// transformers.js, through its pipeline.

import { importFrom, SAMPLE_RATE, runDriver } from "./harness.mjs";

await runDriver(async (request) => {
  const { env, pipeline } = await importFrom(request, "dist/transformers.node.mjs");
  env.allowRemoteModels = false;
  const transcribe = await pipeline("automatic-speech-recognition", request.folder, {
    session_options: { intraOpNumThreads: request.threads },
  });
  return (samples) => {
    const maxNewTokens = Math.ceil((samples.length / SAMPLE_RATE) * request.tokens_per_second);
    return transcribe(samples, { max_new_tokens: maxNewTokens });
  };
});
