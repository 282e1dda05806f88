"""What ``self.log`` records: accumulating values, reducing them over the ranks, and writing them."""
