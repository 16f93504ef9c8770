# CoT-MAE (Wu et al., 2023), from bert-base-uncased. Its best model took --max-steps 1200000.
objective: cotmae
paper_corpus: {name: "MS MARCO's documents (msmarco-docs.tsv), not its passages", least_documents: 1000000, least_mean_words: 150}
batch_size: 512
max_steps: 800000
warmup_steps: 0.1
max_length: 128
document_length: 1000000  # documents stay whole
short_span_rate: 0.15
strategies: [near, random, overlap]
mask_rate: 0.3
decoder_mask_rate: 0.45
head_layers: 2
similarity: dot
temperature: 1.0
learning_rate: 1.0e-4
weight_decay: 0.01
# This library's additions, turned off.
head_warmup: 0
hold_out: false
embedding_rate_factor: 1
dropout: 0.1
