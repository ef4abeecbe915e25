"""Text generation: the engine, its scheduler, the KV cache, the compiled step and the sampler."""
