from tests.conformance.stock import Stock


class TestStock(Stock):
    pass
