"""A small dev server. It logs and stores each word that a FIFO brings, and answers with all of them."""

import sqlite3
from pathlib import Path

pipe, db = Path("pipe"), sqlite3.connect("db", isolation_level=None)
db.execute("CREATE TABLE words (word)")
while True:
    word = pipe.read_text().strip()
    print(word, flush=True)
    db.execute("INSERT INTO words VALUES (?)", [word])
    pipe.write_text(" ".join(word for (word,) in db.execute("SELECT word FROM words")))
