"""Files on a disk or at a URL. `listing` finds them and `storage` reads them.

Shards are read in ranges, where they lie. Every other reader gets a local copy from `mirror`.
"""
