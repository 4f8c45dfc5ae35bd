"""Redis and Valkey: alone, behind Sentinel, or as a Cluster.

It speaks RESP2 itself, because the server is not trusted and redis-py's public interface cannot
bound it: a reply may take any memory, each read has its own timeout, and RedisCluster builds a
table as large as a server tells it to. So an engine's own redis-py, if it has one, is never loaded.
"""
