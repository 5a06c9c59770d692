"""Many recordings at once, with no experiment: embedding, identification, clustering and a label audit."""
