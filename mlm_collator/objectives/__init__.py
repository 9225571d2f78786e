"""Other objectives: masked diffusion with its sampler, and the denoising of T5, BART and UL2."""
