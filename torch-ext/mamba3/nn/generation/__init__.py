"""Generation: prompts, decoding steps, sampling, and the loop over them."""
