"""Long sequences: `context_parallel=`, `chunk_tokens=` and `offload_activations=`."""
