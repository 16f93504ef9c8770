# coCondenser's two rounds on MS MARCO passages (Gao and Callan, 2022), as in the authors' Tevatron example.
# The published figures use RocketQA's corpus, which has titles (--titles-file).
# Departures: with --data, round one's negatives are BM25's own top 30, where the authors sample the official
# triples (give such rows, one per query, as --train); mining also passes over copies of a positive; a query's
# positives rotate in a shuffled order; the last batch of an epoch may be larger than the others.
rounds: 2
num_train_epochs: 3
later_epochs: 2
batch_size: 8
negatives: 7
repeat_negatives: true
negative_pool: 30
mining_depth: 200
separate_pools: true
learning_rate: 5.0e-6
warmup_steps: 0.1
weight_decay: 0
query_max_length: 32
passage_max_length: 128
title_separator: "[SEP]"
pooling: cls
similarity: dot
temperature: 1.0
# This library's additions, turned off.
hold_out: false
keep_best: false
mask_false_negatives: false
embedding_rate_factor: 1
dropout: 0.1
