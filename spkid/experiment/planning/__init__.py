"""Adds the nodes of one system to the graph."""
