# coCondenser (Gao and Callan, 2022), from a Condenser checkpoint with its head.
# The authors' script for cutting spans is lost; sentences are packed as for Condenser.
objective: cocondenser
paper_corpus: {name: "English Wikipedia's articles", least_documents: 1000000, least_mean_words: 150}
batch_size: 2048
num_train_epochs: 8
warmup_steps: 0.1
max_length: 128
document_length: 1000000  # documents stay whole
query_span_rate: 0
deletion_rate: 0
short_span_rate: 0.1
mask_rate: 0.15
encoder_mlm: true
similarity: dot
temperature: 1.0
learning_rate: 1.0e-4
weight_decay: 0.01
# This library's additions, turned off.
head_warmup: 0
hold_out: false
embedding_rate_factor: 1
dropout: 0.1
