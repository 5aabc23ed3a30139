"""Resources, their wire form and their CRDs. No I/O."""
