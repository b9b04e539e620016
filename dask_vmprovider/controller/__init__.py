"""The only reconciler: it makes the cloud's VMs match what the user asked for.

It runs in threads and knows nothing of ``SpecCluster``.
"""
