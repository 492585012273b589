target_sources(roton_core PRIVATE
  builtins.c
  collection_builtins.c
  jinja.c
  lexer.c
  operators.c
  parse_expression.c
  parse_statement.c
  print.c
  string_builtins.c
  text.c
  value.c
)
