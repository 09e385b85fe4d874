"""One pass each way on a large factor graph without loops."""
