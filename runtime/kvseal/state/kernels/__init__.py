"""The work that kvseal does on a pool's device: zeroing, copying, and the checks of tables.

Each job has a form in torch, which runs anywhere and says what is right, and one in Triton, whose
launches do not grow with the layers. `choice` takes the second only after the `proof` has shown,
on this very device, that the two agree.
"""
