"""Long sequences: `context_parallel=`, `chunk_tokens=` and `offload_activations=`.

parallel          checking a model for `context_parallel=`, and what is put on it
group             the ranks that split one batch, and their meetings
split             one split call, and the moves between tokens and heads
heads             attention over all tokens with some of the heads
calls             how a group agrees to split a call
probe             trying whether a split call gives the whole one's results
custom            a model of the user's own
decoders, masks   a decoder of transformers, and how it attends
tokenwise         trying whether a layer treats each token by itself
chunks            running a function on a few tokens at a time
logits            logits that are computed in chunks by their loss
chunked_forward   what is put on a head or a layer
chunking          finding the head and the layers
offloading        saved tensors on their way to the host and back
"""
