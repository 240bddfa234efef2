#include "syntax.h"

#include <cstdlib>

#include "memory.h"

namespace {

bool is_word(char c) { return isalnum((u8)c) || c == '_' || c == '$' || c == '%' || c == '.'; }

vector<Token> tokenize(const string &source) {
  vector<Token> tokens;
  int line = 1;
  for (const char *at = source.c_str(); *at;) {
    const char *start = at++;
    if (isspace((u8)*start)) {
      line += *start == '\n';
    } else if (*start == '/' && *at == '/') {
      at += strcspn(at, "\n");
    } else if (*start == '/' && *at == '*') {
      while (*at && strncmp(at, "*/", 2)) line += *at++ == '\n';
      if (*at) at += 2;
    } else {
      if (*start == '"') at += strcspn(at, "\""), at += *at != 0;
      while (is_word(*start) && (is_word(*at) || !strncmp(at, "::", 2))) at += *at == ':' ? 2 : 1;
      tokens.push_back({string(start, at), line});
    }
  }
  tokens.push_back({"", line});
  return tokens;
}

struct Declaration {
  string name;
  Type type = NO_TYPE;
  u64 size = 0, alignment = 0;
};

struct Reader {
  const vector<Token> &tokens;
  size_t at;

  const string &peek(size_t ahead = 0) const { return tokens[std::min(at + ahead, tokens.size() - 1)].text; }
  const string &next() {
    if (peek().empty()) refuse("the text ends early");
    return tokens[at++].text;
  }
  bool accept(const char *text) { return peek() == text && ++at; }
  void expect(const char *text) {
    if (!accept(text)) refuse(format("%s is expected", text));
  }
  [[noreturn]] void refuse(const string &why) const {
    fail(INVALID_PTX, "the emulator cannot read PTX line %d at '%s': %s", tokens[at].line, peek().c_str(), why.c_str());
  }
  void skip_line() {
    for (const int line = tokens[at].line; tokens[at].line == line && !peek().empty();) ++at;
  }
  void skip_braces() {
    expect("{");
    for (int depth = 1; depth;) depth += peek() == "{", depth -= next() == "}";
  }

  Operand number() {
    const bool minus = accept("-");
    if (!isdigit((u8)peek()[0])) refuse("a number is expected");
    const char *text = next().c_str();
    const char form = text[0] == '0' ? tolower(text[1]) : 0;
    Operand made;
    if (form == 'f' || form == 'd') {
      made.kind = Operand::Real, made.value = strtoull(text + 2, nullptr, 16), made.name = form;
      made.real = float_value(made.value, form == 'f' ? F32 : F64);
    } else if (strchr(text, '.')) {
      made.kind = Operand::Real, made.real = atof(text);
    } else {
      made.kind = Operand::Integer, made.value = form == 'b' ? strtoull(text + 2, nullptr, 2) : strtoull(text, nullptr, 0);
    }
    if (minus) made.value = -made.value, made.real = -made.real, made.name = "";
    return made;
  }

  // What follows a state space: its alignment and type, its name, and any dims.
  Declaration declaration() {
    Declaration made;
    u64 lanes = 1;
    bool is_pointer = false;
    while (peek()[0] == '.') {
      const string word = next().substr(1);
      is_pointer |= !word.rfind("ptr", 0);
      if (word.size() >= 5 && word.substr(word.size() - 5) == "align") {
        const u64 alignment = number().value;
        if (!is_pointer) made.alignment = alignment;
      } else if (word == "v2" || word == "v4") {
        lanes = word[1] - '0';
      } else if (type_named(word) != NO_TYPE) {
        made.type = type_named(word);
      }
    }
    if (made.type == NO_TYPE) refuse("its type is not emulated");
    made.name = next(), made.size = lanes * bits_of(made.type) / 8;
    made.alignment = std::max({made.alignment, made.size, (u64)1});
    while (accept("[")) made.size *= peek() == "]" ? 0 : number().value, expect("]");
    return made;
  }

  vector<Declaration> parameters() {
    vector<Declaration> list;
    if (accept("("))
      while (!accept(")")) expect(".param"), list.push_back(declaration()), accept(",");
    return list;
  }
};

u32 place(u32 &end, u64 size, u64 alignment) {
  const u32 start = round_up(end, alignment);
  end = start + size;
  return start;
}

Operand operand_of(Operand::Kind kind, i64 value, Space space = Space::Generic) {
  Operand made;
  made.kind = kind, made.value = value, made.space = space;
  return made;
}

class BodyReader {
 public:
  explicit BodyReader(const Module &module) : module(module) {}

  Body kernel(size_t start) {
    Reader in{module.tokens, start + 1};
    Scope scope;
    for (const Declaration &one : in.parameters()) {
      body.parameters.push_back({place(body.parameter_bytes, one.size, one.alignment), (u32)one.size});
      scope.names[one.name] = operand_of(Operand::Variable, body.parameters.back().offset, Space::Param);
    }
    while (in.peek() != "{") {
      const string &word = in.next();
      u32 dims[3] = {1, 1, 1};
      if (word != ".maxntid" && word != ".reqntid" && word != ".reqnctapercluster") continue;
      for (int axis = 0; axis == 0 || (axis < 3 && in.accept(",")); ++axis) dims[axis] = in.number().value;
      if (word == ".reqnctapercluster") memcpy(body.cluster, dims, sizeof dims);
      else body.max_threads = dims[0] * dims[1] * dims[2];
    }
    block(in, scope, -1);
    add(in.tokens[in.at - 1].line, "exit");
    body.static_shared = shared_end - SHARED_START;
    body.dynamic_start = round_up(shared_end, dynamic_alignment);
    for (Statement &statement : body.statements)
      for (Operand &operand : statement.operands) place_dynamic_shared(operand);
    return std::move(body);
  }

 private:
  struct Scope {
    Scope *outer = nullptr;
    std::map<string, Operand> names;
    std::map<string, Type> families;  // `%r<9>` declares the family `%r`.
  };
  const Module &module;
  Body body;
  std::map<string, u32> shared_places;
  u32 shared_end = SHARED_START;
  u64 dynamic_alignment = 16;
  int depth = 0;

  void place_dynamic_shared(Operand &operand) {
    if (operand.kind == Operand::Variable && operand.name == "dynamic") operand.value += body.dynamic_start;
    for (Operand &part : operand.parts) place_dynamic_shared(part);
  }

  Statement &add(int line, const string &opcode) {
    Statement &made = body.statements.emplace_back();
    made.line = line;
    for (size_t start = 0, end; start <= opcode.size(); start = end + 1) {
      end = std::min(opcode.find('.', start), opcode.size());
      made.words.push_back(opcode.substr(start, end - start));
    }
    return made;
  }

  Operand new_register(Type type) {
    body.registers.push_back(type);
    return operand_of(Operand::Register, body.registers.size() - 1);
  }

  Operand new_label() {
    body.labels.push_back(0);
    return operand_of(Operand::Label, body.labels.size() - 1);
  }

  Operand shared_variable(const string &name, u64 size, u64 alignment) {
    if (size && !shared_places.count(name)) shared_places[name] = place(shared_end, size, alignment);
    Operand made = operand_of(Operand::Variable, size ? shared_places[name] : 0, Space::Shared);
    if (!size) made.name = "dynamic", dynamic_alignment = std::max(dynamic_alignment, alignment);
    return made;
  }

  Operand named(Reader &in, Scope &innermost) {
    const string &name = in.next();
    if (name == "_") return {};
    if (name == "WARP_SZ") return operand_of(Operand::Integer, 32);
    const string family = name.substr(0, name.find_last_not_of("0123456789") + 1);
    for (Scope *scope = &innermost; scope; scope = scope->outer) {
      if (auto found = scope->names.find(name); found != scope->names.end()) return found->second;
      if (auto found = scope->families.find(family); found != scope->families.end())
        return scope->names[name] = new_register(found->second);
    }
    if (auto found = module.variables.find(name); found != module.variables.end()) {
      const Module::Global &variable = found->second;
      if (variable.space == Space::Shared) return shared_variable(name, variable.size, variable.alignment);
      return operand_of(Operand::Variable, variable.address, Space::Global);
    }
    if (name[0] != '%') --in.at, in.refuse("the name is not declared");
    Operand special = operand_of(Operand::Special, 0);
    special.name = name;
    return special;
  }

  Operand operand(Reader &in, Scope &scope) {
    if (in.peek() == "-" || isdigit((u8)in.peek()[0])) return in.number();
    if (in.peek() == "{" || in.peek() == "[") {
      Operand made = operand_of(in.next() == "{" ? Operand::Vector : Operand::Address, 0);
      do {
        made.parts.push_back(operand(in, scope));
        if (in.accept("+") || in.peek() == "-") made.value += in.number().value;
      } while (in.accept(","));
      in.expect(made.kind == Operand::Vector ? "}" : "]");
      return made;
    }
    const bool negated = in.accept("!");
    Operand made = named(in, scope);
    made.negated = negated;
    if (made.kind == Operand::Variable && in.accept("+")) made.value += in.number().value;
    if (!in.accept("|")) return made;
    Operand pair = operand_of(Operand::Pair, 0);
    pair.parts = {made, named(in, scope)};
    return pair;
  }

  vector<Operand> arguments(Reader &in, Scope &scope) {
    vector<Operand> list;
    if (in.accept("("))
      while (!in.accept(")")) list.push_back(operand(in, scope)), in.accept(",");
    in.accept(",");
    return list;
  }

  // A call's parameters lie in local memory, and the callee's names for them are aliases.
  void call(Reader &in, Scope &scope, Operand guard) {
    const int line = in.tokens[in.at].line;
    vector<Operand> given = arguments(in, scope);
    const string name = in.next();
    in.accept(",");
    for (const Operand &one : arguments(in, scope)) given.push_back(one);
    const Operand end = new_label();
    if (guard.kind != Operand::Sink) {
      Statement &skip = add(line, "bra");
      skip.guard = guard, skip.guard.negated ^= true, skip.operands = {end};
    }
    if (auto found = module.functions.find(name); found != module.functions.end()) {
      if (++depth > 16) in.refuse("recursion is not emulated");
      Reader callee{module.tokens, found->second};
      vector<Declaration> formal = callee.parameters();
      callee.next();
      for (const Declaration &one : callee.parameters()) formal.push_back(one);
      if (formal.size() != given.size()) in.refuse("the call does not match its function");
      Scope own;
      for (size_t at = 0; at < formal.size(); ++at) own.names[formal[at].name] = given[at];
      while (callee.peek() != "{") callee.next();
      block(callee, own, end.value);
      --depth;
    } else {
      add(line, name == "__assertfail" ? "trap" : name).operands = given;
    }
    body.labels[end.value] = body.statements.size();
    in.expect(";");
  }

  void directive(Reader &in, Scope &scope) {
    const string word = in.next();
    if (word == ".loc") return --in.at, in.skip_line();
    if (!word.rfind(".reg", 0)) {
      const Type type = type_named((word == ".reg" ? in.next() : word.substr(4)).substr(1));
      if (type == NO_TYPE) in.refuse("such registers are not emulated");
      do {
        const string &name = in.next();
        if (in.accept("<")) in.next(), in.expect(">"), scope.families[name] = type;
        else scope.names[name] = new_register(type);
      } while (in.accept(","));
    } else if (word == ".local" || word == ".param") {
      const Declaration one = in.declaration();
      scope.names[one.name] = operand_of(Operand::Variable, place(body.local_bytes, one.size, one.alignment), Space::Local);
    } else if (word == ".shared") {
      const Declaration one = in.declaration();
      scope.names[one.name] = shared_variable(one.name, one.size, one.alignment);
    } else if (word == ".pragma") {
      while (in.peek() != ";") in.next();
    } else {
      --in.at, in.refuse("the directive is not emulated");
    }
    in.expect(";");
  }

  // `exit_label` is where `ret` goes, or -1 in the kernel itself.
  void block(Reader &in, Scope &outer, i64 exit_label) {
    Scope scope;
    scope.outer = &outer;
    in.expect("{");
    for (Reader ahead = in; ahead.peek() != "}";) {
      if (ahead.peek() == "{") ahead.skip_braces();
      else if (const string &name = ahead.next(); ahead.peek() == ":") scope.names[name] = new_label();
    }
    while (!in.accept("}")) {
      if (in.peek() == "{") {
        block(in, scope, exit_label);
      } else if (in.peek(1) == ":") {
        Operand &label = scope.names[in.next()];
        in.next();
        body.labels[label.value] = body.statements.size();
        if (in.accept(".branchtargets"))
          while (!in.accept(";")) label.parts.push_back(named(in, scope)), in.accept(",");
      } else if (in.peek()[0] == '.') {
        directive(in, scope);
      } else if (!in.accept(";")) {
        statement(in, scope, exit_label);
      }
    }
  }

  void statement(Reader &in, Scope &scope, i64 exit_label) {
    const Operand guard = in.accept("@") ? operand(in, scope) : Operand{};
    const int line = in.tokens[in.at].line;
    const string &opcode = in.next();
    if (opcode == "call" || opcode == "call.uni") return call(in, scope, guard);
    vector<Operand> operands;
    while (!in.accept(";")) operands.push_back(operand(in, scope)), in.accept(",");
    const bool returns = opcode == "ret" || opcode == "ret.uni";
    if (returns && exit_label >= 0) operands = {operand_of(Operand::Label, exit_label)};
    Statement &made = add(line, !returns ? opcode : exit_label >= 0 ? "bra" : "exit");
    made.guard = guard, made.operands = std::move(operands);
  }
};

vector<u8> initializer(Reader &in, Type type, const Module &module) {
  vector<u8> bytes;
  while (in.peek() != ";") {
    if (in.accept("{") || in.accept("}") || in.accept(",") || in.accept("generic") || in.accept("(") || in.accept(")")) continue;
    u64 bits;
    if (auto found = module.variables.find(in.peek()); found != module.variables.end()) {
      bits = found->second.address, in.next();
    } else {
      const Operand value = in.number();
      bits = value.kind == Operand::Real ? float_bits(value.real, type) : value.value;
    }
    bytes.insert(bytes.end(), (u8 *)&bits, (u8 *)&bits + bits_of(type) / 8);
  }
  return bytes;
}

}  // namespace

Module::Module(const string &text, void *owner) : source(text), tokens(tokenize(text)) {
  for (Reader in{tokens, 0}; !in.peek().empty();) {
    if (in.peek() == "{") {
      in.skip_braces();
      continue;
    }
    const string &word = in.next();
    if (word == ".version") {
      version = in.number().real * 10 + 0.5;
    } else if (word == ".target") {
      target = in.next();
    } else if (word == ".entry" || word == ".func") {
      const size_t start = in.at;
      in.parameters();
      const string &name = in.next();
      while (in.peek() != "{" && in.peek() != ";") in.accept(".pragma") ? in.at += 2 : (in.next(), 0);
      if (in.peek() == "{") (word == ".entry" ? kernels : functions)[name] = start;
    } else if (word == ".shared") {
      const Declaration one = in.declaration();
      variables[one.name] = {Space::Shared, 0, one.size, one.alignment};
    } else if (word == ".global" || word == ".const") {
      const Declaration one = in.declaration();
      vector<u8> bytes = in.accept("=") ? initializer(in, one.type, *this) : vector<u8>();
      bytes.resize(std::max<u64>(bytes.size(), one.size));
      const u64 address = memory::allocate(bytes.size(), memory::Kind::Variable, owner);
      std::copy(bytes.begin(), bytes.end(), (u8 *)address);
      variables[one.name] = {Space::Global, address, bytes.size(), one.alignment};
    }
  }
  if (target.rfind("sm_", 0)) fail(INVALID_IMAGE, "the image is neither PTX nor a cubin that was compiled under the emulator");
}

Body Module::body_of(const string &kernel) const { return BodyReader(*this).kernel(kernels.at(kernel)); }

string Module::line(int number) const {
  size_t start = 0;
  while (--number) start = source.find('\n', start) + 1;
  start = source.find_first_not_of(" \t", start);
  string text = source.substr(start, source.find('\n', start) - start);
  std::replace(text.begin(), text.end(), '\t', ' ');
  return text.size() > 160 ? text.substr(0, 100) + " ... " + text.substr(text.size() - 55) : text;
}
