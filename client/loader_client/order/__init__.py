"""Which samples a rank reads: permutations, ranks, samplers and the cursor."""
