// PTX's text as a stream of words, strings and punctuation marks.
#pragma once

#include <cstring>

#include "opcode.h"

namespace stand_in {

class Tokens {
  public:
    explicit Tokens(std::string_view text) : rest(text) { advance(); }

    std::string_view peek() const { return current; }
    bool at_end() const { return current.empty(); }
    bool at_number() const { return !at_end() && (isdigit(current[0]) || current == "-"); }

    std::string take() {
        require(!at_end(), "the PTX ends too early", CUDA_ERROR_INVALID_PTX);
        std::string token(current);
        advance();
        return token;
    }

    bool accept(std::string_view token) {
        if (current != token) return false;
        advance();
        return true;
    }

    void expect(std::string_view token) {
        if (accept(token)) return;
        throw Error{CUDA_ERROR_INVALID_PTX, "the stand-in expects " + std::string(token) + " in the PTX before " +
                                                std::string(current) + std::string(rest.substr(0, 40))};
    }

    // An integer, or the bits of a float, which PTX writes as 0f3F800000 or 0d3FF0000000000000.
    Word take_number() {
        if (accept("-")) return -take_number();
        if (!at_number()) expect("a number");
        std::string text = take();
        bool is_float = text.size() > 2 && strchr("fFdD", text[1]);
        return is_float ? strtoull(text.c_str() + 2, nullptr, 16) : strtoull(text.c_str(), nullptr, 0);
    }

    void skip_past(std::string_view token) {
        while (take() != token) {}
    }

    void skip_line() {
        skip_until("\n");
        advance();
    }

  private:
    std::string_view current, rest;

    void skip_until(std::string_view mark) { rest.remove_prefix(std::min(rest.find(mark), rest.size())); }

    void advance() {
        while (!rest.empty() && (isspace(rest[0]) || rest.starts_with("//"))) {
            if (isspace(rest[0]))
                rest.remove_prefix(1);
            else
                skip_until("\n");
        }
        current = rest.substr(0, token_length());
        rest.remove_prefix(current.size());
    }

    size_t token_length() const {
        if (rest.starts_with('"')) return rest.find('"', 1) + 1;
        size_t length = 0;
        while (length < rest.size()) {
            if (isalnum(rest[length]) || strchr("_$%.", rest[length]))
                length++;
            else if (rest.substr(length).starts_with("::"))
                length += 2;
            else
                break;
        }
        return std::max<size_t>(length, 1);
    }
};

}  // namespace stand_in
