"""Finding sessions: the words of each, the databases' full-text indexes of those, and the queries."""
