"""Tests that need Triton: on a GPU, or else under its interpreter."""
