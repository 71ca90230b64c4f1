"""One file per method: its paper, its rule and where it departs from them."""
