"""Writing a collection's folder, and reading any folder back."""

import json


def write_beir(folder, documents, queries, qrels, split="test"):
    """`documents` are (id, title, text), `queries` map ids to texts, and `qrels` to the relevant documents' ids."""
    (folder / "qrels").mkdir(parents=True, exist_ok=True)
    rows = {
        "corpus": [{"_id": id_, "title": title, "text": text} for id_, title, text in documents],
        "queries": [{"_id": id_, "text": text} for id_, text in queries.items()],
    }
    for name, records in rows.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    judged = "".join(f"{query}\t{id_}\t1\n" for query, relevant in qrels.items() for id_ in relevant)
    (folder / "qrels" / f"{split}.tsv").write_text("query-id\tcorpus-id\tscore\n" + judged)
    return folder


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
