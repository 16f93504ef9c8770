# Condenser (Gao and Callan, 2021), from bert-base-uncased. The authors train in fp16, which --fp16 selects.
objective: condenser
paper_corpus: {name: English Wikipedia and BookCorpus, least_documents: 1000000}
batch_size: 1024
num_train_epochs: 8
warmup_steps: 0.1
max_length: 128
document_length: 126  # so that an epoch visits every block, and not one block of each article
short_span_rate: 0.1
mask_rate: 0.15
head_layers: 2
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
