"""Users' files to Arrow tables (`readers`), and filled tables back to files like them (`writers`).

`outputs` and `npy` do not import Arrow, so that arrays never wait for it.
"""
