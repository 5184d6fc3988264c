"""From a Python function to Tile IR, through cuTile."""
