"""Read, build and write ONNX graphs. Nothing here is specific to Moonshine."""
