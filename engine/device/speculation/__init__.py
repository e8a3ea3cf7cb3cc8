"""Speculative decoding: the drafters, the program that checks their drafts, and the choice of a length."""
