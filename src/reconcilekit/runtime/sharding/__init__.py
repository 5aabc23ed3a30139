"""Which objects this replica serves, and how they are handed between replicas."""
