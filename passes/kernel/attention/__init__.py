"""The parts of the algorithm: visibility, scores, softmax and epilogue."""
