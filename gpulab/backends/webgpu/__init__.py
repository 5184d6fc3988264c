"""Runs Tile IR on any GPU: `threads/` lowers tiles to threads, `wgsl` spells that, and wgpu runs it."""
