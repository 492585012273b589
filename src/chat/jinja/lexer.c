#include "chat/jinja/lexer.h"

#include <ctype.h>
#include <stdlib.h>

#include "base/utf8.h"
#include "chat/jinja/text.h"

struct lexer {
    struct sandbox *sandbox;
    struct str source; /* followed by a NUL, so one character ahead can always be read */
    size_t at, counted;
    int line; /* at `counted` */
    struct lexeme *lexemes;
    size_t count, capacity;
};

/* Without a byte-order mark or one last newline, and with every line ending as \n. */
static struct str clean_source(struct sandbox *sandbox, struct str source)
{
    source = text_plain(sandbox, source).bytes;
    char *clean = sandbox_alloc(sandbox, source.length + 1, 1);
    size_t length = 0;
    for (size_t i = str_starts_with(source, UTF8_BOM) ? UTF8_BOM.length : 0; i < source.length; i++)
        if (source.data[i] != '\n' || !i || source.data[i - 1] != '\r')
            clean[length++] = source.data[i] == '\r' ? '\n' : source.data[i];
    if (length && clean[length - 1] == '\n')
        clean[--length] = '\0';
    return (struct str){clean, length};
}

static int current_line(struct lexer *l)
{
    for (; l->counted < l->at; l->counted++)
        l->line += l->source.data[l->counted] == '\n';
    return l->line;
}

__attribute__((noreturn)) static void fail(struct lexer *l, const char *problem)
{
    sandbox_fail(l->sandbox, "line %d: %s", current_line(l), problem);
}

static void emit(struct lexer *l, enum lexeme_kind kind, struct str text)
{
    l->lexemes = sandbox_grow(l->sandbox, l->lexemes, l->count, &l->capacity, sizeof *l->lexemes);
    l->lexemes[l->count++] = (struct lexeme){kind, current_line(l), text};
}

static struct str rest(const struct lexer *l)
{
    return str_slice(l->source, l->at, l->source.length);
}

static bool take(struct lexer *l, const char *text)
{
    bool found = str_starts_with(rest(l), str_from(text));
    l->at += found ? strlen(text) : 0;
    return found;
}

static struct str stripped(struct lexer *l, struct str text, int ends)
{
    return text_strip(l->sandbox, (struct text){.bytes = text}, ends, (struct str){0}).bytes;
}

static void skip_space(struct lexer *l)
{
    l->at = l->source.length - stripped(l, rest(l), STRIP_START).length;
}

/* Takes `closer` with its sign, and the white space that goes with it. */
static bool take_closer(struct lexer *l, const char *closer)
{
    size_t start = l->at;
    bool strip = take(l, "-"), keep = !strip && take(l, "+");
    if (!take(l, closer)) {
        l->at = start;
        return false;
    }
    if (strip)
        skip_space(l);
    else if (!keep && closer[0] != '}')
        take(l, "\n");
    return true;
}

/* Emits the data from here to the tag at `tag`, and steps over the tag's opener and sign. */
static void lex_data(struct lexer *l, size_t tag)
{
    const char *source = l->source.data;
    struct str data = str_slice(l->source, l->at, tag);
    char sign = source[tag + 2];
    if (sign == '-') {
        data = stripped(l, data, STRIP_END);
    } else if (sign != '+' && source[tag + 1] != '{') {
        size_t line = tag;
        while (line > l->at && (source[line - 1] == ' ' || source[line - 1] == '\t'))
            line--;
        if (!line || source[line - 1] == '\n')
            data.length = line - l->at;
    }
    if (data.length)
        emit(l, LEXEME_DATA, data);
    l->at = tag + 2 + (sign == '-' || sign == '+');
}

static void append_code(struct lexer *l, const char *digits, size_t most, int base)
{
    char number[9] = {0};
    size_t length = strspn(l->source.data + l->at, digits);
    length = length < most ? length : most;
    memcpy(number, l->source.data + l->at, length);
    l->at += length;
    long code = strtol(number, NULL, base);
    if ((base == 16 && length < most) || code > 0x10ffff)
        fail(l, "a string has a bad escape");
    utf8_append(&l->sandbox->scratch, (code & ~0x7ff) == 0xd800 ? 0xfffd : (int32_t)code);
}

/* Python's escapes. An unknown one keeps its backslash. */
static void lex_escape(struct lexer *l)
{
    static const char letters[] = "\\'\"abfnrtv", meanings[] = "\\'\"\a\b\f\n\r\t\v";
    char c = l->source.data[l->at];
    const char *letter = memchr(letters, c, sizeof letters - 1);
    if (letter) {
        buffer_append_char(&l->sandbox->scratch, meanings[letter - letters]);
        l->at++;
    } else if (take(l, "x") || take(l, "u") || take(l, "U")) {
        append_code(l, "0123456789abcdefABCDEF", c == 'x' ? 2 : c == 'u' ? 4 : 8, 16);
    } else if (c >= '0' && c <= '7') {
        append_code(l, "01234567", 3, 8);
    } else if (!take(l, "\n")) {
        buffer_append_char(&l->sandbox->scratch, '\\');
    }
}

static void lex_string(struct lexer *l)
{
    const char quote[] = {l->source.data[l->at++], '\0'};
    buffer_truncate(&l->sandbox->scratch, 0);
    while (!take(l, quote)) {
        if (l->at == l->source.length)
            fail(l, "a string is not closed");
        if (take(l, "\\"))
            lex_escape(l);
        else
            buffer_append_char(&l->sandbox->scratch, l->source.data[l->at++]);
    }
    emit(l, LEXEME_STRING, sandbox_copy(l->sandbox, buffer_str(&l->sandbox->scratch)));
}

static size_t number_length(const char *text)
{
    size_t length = strspn(text, "0123456789_");
    if (text[-1] == '.') /* an index, as in pairs.0.1 */
        return length;
    if (text[length] == '.' && isdigit((uint8_t)text[length + 1]))
        length += 1 + strspn(text + length + 1, "0123456789_");
    if (text[length] == 'e' || text[length] == 'E') {
        size_t digits = length + 1 + (text[length + 1] == '+' || text[length + 1] == '-');
        if (isdigit((uint8_t)text[digits]))
            length = digits + strspn(text + digits, "0123456789");
    }
    return length;
}

static size_t symbol_length(struct lexer *l)
{
    static const char *const pairs[] = {"**", "//", "==", "!=", "<=", ">=", NULL};
    for (const char *const *pair = pairs; *pair; pair++)
        if (str_starts_with(rest(l), str_from(*pair)))
            return 2;
    if (!str_contains(STR("+-*/%~<>=()[]{}.,:|"), str_slice(l->source, l->at, l->at + 1)))
        fail(l, "unexpected character");
    return 1;
}

static void lex_tag(struct lexer *l, const char *closer)
{
    int braces = 0;
    for (skip_space(l); braces > 0 || !take_closer(l, closer); skip_space(l)) {
        if (l->at == l->source.length)
            fail(l, "a tag is not closed");
        const char *text = l->source.data + l->at;
        if (*text == '"' || *text == '\'') {
            lex_string(l);
            continue;
        }
        size_t length = 0;
        while (isalnum((uint8_t)text[length]) || text[length] == '_')
            length++;
        enum lexeme_kind kind = !length ? LEXEME_SYMBOL : isdigit((uint8_t)*text) ? LEXEME_NUMBER : LEXEME_NAME;
        if (kind != LEXEME_NAME)
            length = kind == LEXEME_NUMBER ? number_length(text) : symbol_length(l);
        braces += (*text == '{') - (*text == '}');
        emit(l, kind, (struct str){text, length});
        l->at += length;
    }
    emit(l, LEXEME_CLOSE, str_from(closer));
}

static void skip_comment(struct lexer *l)
{
    while (!take_closer(l, "#}"))
        if (l->at == l->source.length || ++l->at == l->source.length)
            fail(l, "a comment is not closed");
}

/* Takes the rest of a tag that holds `word` alone. */
static bool take_lone_word(struct lexer *l, const char *word)
{
    size_t start = l->at;
    skip_space(l);
    if (take(l, word)) {
        skip_space(l);
        if (take_closer(l, "%}"))
            return true;
    }
    l->at = start;
    return false;
}

/* The offset of the next '{' that one of `kinds` follows, or the source's length. */
static size_t next_tag(const struct lexer *l, size_t at, const char *kinds)
{
    const char *source = l->source.data;
    while (at < l->source.length && !(source[at] == '{' && source[at + 1] && strchr(kinds, source[at + 1])))
        at++;
    return at;
}

static void lex_raw(struct lexer *l)
{
    struct str opener = str_slice(l->source, 0, l->at);
    if (str_ends_with(opener, STR("%}\n")) && !str_ends_with(opener, STR("-%}\n")))
        l->at--; /* trim_blocks spares this one newline */
    for (size_t tag = l->at; (tag = next_tag(l, tag, "%")) < l->source.length; tag++) {
        struct lexer ahead = *l;
        ahead.at = tag + 2 + (l->source.data[tag + 2] == '-' || l->source.data[tag + 2] == '+');
        if (take_lone_word(&ahead, "endraw")) {
            lex_data(l, tag);
            l->at = ahead.at;
            return;
        }
    }
    fail(l, "a raw block is not closed");
}

const struct lexeme *lex_template(struct sandbox *sandbox, struct str source)
{
    struct lexer l = {.sandbox = sandbox, .source = clean_source(sandbox, source), .line = 1};
    for (size_t tag; (tag = next_tag(&l, l.at, "{%#")) < l.source.length;) {
        char kind = l.source.data[tag + 1];
        lex_data(&l, tag);
        if (kind == '#') {
            skip_comment(&l);
        } else if (kind == '%' && take_lone_word(&l, "raw")) {
            lex_raw(&l);
        } else {
            emit(&l, kind == '%' ? LEXEME_STATEMENT : LEXEME_PRINT, str_slice(l.source, tag, tag + 2));
            lex_tag(&l, kind == '%' ? "%}" : "}}");
        }
    }
    if (l.at < l.source.length)
        emit(&l, LEXEME_DATA, rest(&l));
    emit(&l, LEXEME_END, STR("the end"));
    return l.lexemes;
}
