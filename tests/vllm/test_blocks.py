from tests.conformance.blocks import Blocks


class TestBlocks(Blocks):
    pass
