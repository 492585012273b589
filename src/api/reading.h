/* Reading the parts of a request that several APIs spell alike. */
#pragma once

#include "api/job.h"

/* The required array of messages. */
struct field read_message_list(const struct field *body);

/* The member "role". */
enum role read_role(const struct field *message);

/* Appends a string, or a list of blocks with a newline between them. What is no text becomes a short note. */
void read_content(const struct field *parent, const char *key, struct buffer *text);
void read_content_block(const struct field *block, struct buffer *text);
void append_block(struct buffer *text, struct str block);
void append_image_note(struct buffer *text);

/* A message with content, reasoning and calls, in the shape of Chat Completions, which Ollama's follows. */
struct message *read_chat_message(struct job *job, const struct field *message);

/* Temperature, filters, penalties and the seed. */
void read_sampling(struct job *job, const struct field *options);

/* A string or a list of them. */
void read_stops(struct job *job, const struct field *parent, const char *key);

/* "logprobs" as a switch, and "top_logprobs". */
void read_logprobs(struct job *job, const struct field *body);

/* A level such as "low". Naming one turns thinking on, unless that is settled already; "none" turns it off. */
void read_effort(struct job *job, const struct field *parent, const char *key);

/* "chat_template_kwargs", "enable_thinking" and "thinking_budget", which every API takes beside its own fields. */
void read_thinking_extensions(struct job *job);

/* A format whose "type" is text, json_object or json_schema. `spec` holds "schema" and "strict". */
void read_format(struct job *job, const struct field *format, const struct field *spec);

/* Declares the tool that `definition` describes, under `name`. NULL after a fault. */
struct tool *read_tool(struct job *job, const struct field *definition, struct str name, const char *schema_key);

/* Demands a call: to the named tool, or with an empty name to any. */
void require_call(struct job *job, const struct field *tool_choice, struct str name);
