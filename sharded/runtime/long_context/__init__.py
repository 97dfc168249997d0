"""Long sequences: `context_parallel=`, `chunk_tokens=` and `offload_activations=`.

tokenwise         trying whether a layer treats each token by itself
chunks            running a function on a few tokens at a time
logits            logits that are computed in chunks by their loss
chunked_forward   what is put on a head or a layer
chunking          finding the head and the layers
host_memory       pinned memory, and the error when there is too little
offloading        saved tensors on their way to the host and back
"""
