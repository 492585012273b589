target_sources(roton_core PRIVATE
  bpe.c
  from_gguf.c
  from_json.c
  json_cursor.c
  nfc.c
  splitter.c
  tokenizer.c
  vocabulary.c
)
