// Reads PTX into a Module. No function may recurse, so each gets registers and parameters of its own for good.
#include <set>
#include <unordered_map>

#include "module.h"
#include "tokens.h"

namespace stand_in {
namespace {

struct Function {
    std::vector<Variable *> results, parameters;
    Operand start, return_address;
    bool is_defined = false;
};

class Parser {
  public:
    Parser(Module &module, std::string_view ptx) : module(module), tokens(ptx) {}

    void parse_module() {
        module.mentions.resize(std::size(SPECIAL_REGISTERS));
        while (!tokens.at_end()) parse_top_level();
        for (auto &[name, function] : functions)
            require(function.is_defined, "the stand-in lacks the function " + name, CUDA_ERROR_INVALID_PTX);
    }

  private:
    Module &module;
    Tokens tokens;
    std::unordered_map<Word, Operand> constants;
    std::unordered_map<std::string, Variable *> variables;
    std::map<std::string, Function> functions;
    Line line{}, caller{};

    // Of the body at hand
    std::unordered_map<std::string, Operand> registers, labels;
    std::vector<std::map<std::string, Operand>> scopes;
    std::set<std::string> register_families;  // "%r", after .reg .b32 %r<9>
    std::map<std::string, std::vector<Operand>> jump_tables;
    std::set<Variable *> shared_arrays;
    Function *function = nullptr;  // null in a kernel

    // Declarations

    void parse_top_level() {
        std::string directive = tokens.take();
        if (directive == ".version" || directive == ".target" || directive == ".address_size") {
            tokens.skip_line();
        } else if (directive == ".file") {
            std::string &path = module.files[tokens.take_number()];
            path = tokens.peek().substr(1, tokens.peek().size() - 2);
            tokens.skip_line();
        } else if (directive == ".section") {
            tokens.skip_past("}");
        } else if (directive == ".entry") {
            parse_kernel();
        } else if (directive == ".func") {
            parse_function();
        } else if (directive == ".global" || directive == ".const" || directive == ".shared") {
            parse_variable(directive == ".shared" ? Space::shared : Space::global);
            tokens.expect(";");
        } else if (directive != ".visible" && directive != ".extern" && directive != ".weak") {
            throw Error{CUDA_ERROR_INVALID_PTX, "the stand-in lacks the directive " + directive};
        }
    }

    // As in: .align 4 .b8 name[16] = {1, 2}. With `known`, it only gives that variable a name.
    Variable *parse_variable(Space space, Variable *known = nullptr) {
        size_t element = 0, alignment = 0, count = 1;
        bool is_pointer = false;  // an alignment after .ptr is that of what it points at
        while (tokens.peek().starts_with('.')) {
            std::string word = tokens.take();
            is_pointer |= word == ".ptr";
            if (word == ".align") alignment = tokens.take_number();
            element = std::max<size_t>(element, Type::named(word.substr(1)).bytes());
        }
        if (is_pointer || !alignment) alignment = element;
        std::string name = tokens.take();
        if (tokens.accept("[")) {
            count = tokens.at_number() ? tokens.take_number() : 0;
            tokens.expect("]");
        }
        if (known) return variables[name] = known;
        if (space == Space::shared && !count) {
            if (!module.dynamic_shared)
                module.dynamic_shared = &module.add_variable(name, space, MAX_SHARED_BYTES, alignment);
            return variables[name] = module.dynamic_shared;
        }
        Variable &variable = module.add_variable(name, space, element * count, alignment);
        if (tokens.accept("=")) parse_initial_values(variable.region.begin, element);
        return variables[name] = &variable;
    }

    void parse_initial_values(char *place, size_t element) {
        bool is_list = tokens.accept("{");
        do {
            Word value = tokens.take_number();
            memcpy(place, &value, element);
            place += element;
        } while (tokens.accept(","));
        if (is_list) tokens.expect("}");
    }

    std::vector<Variable *> parse_parameters(Space space, const std::vector<Variable *> &known = {}) {
        std::vector<Variable *> list;
        if (!tokens.accept("(")) return list;
        while (tokens.accept(".param")) {
            list.push_back(parse_variable(space, known.empty() ? nullptr : known.at(list.size())));
            tokens.accept(",");
        }
        tokens.expect(")");
        return list;
    }

    void parse_kernel() {
        Kernel &kernel = module.kernels[tokens.take()];
        kernel.parameters = parse_parameters(Space::parameter);
        while (!tokens.accept("{")) {
            if (tokens.take() != ".maxntid") continue;
            kernel.max_threads = tokens.take_number();
            while (tokens.accept(",")) kernel.max_threads *= tokens.take_number();
        }
        kernel.start = module.code.size();
        function = nullptr;
        parse_body();
        for (Variable *array : shared_arrays)
            if (array != module.dynamic_shared) kernel.shared_bytes += array->region.size;
    }

    // The definition may follow a prototype, whose parameters the calls so far have used.
    void parse_function() {
        Tokens ahead = tokens;
        if (ahead.peek() == "(") ahead.skip_past(")");
        auto [entry, is_new] = functions.try_emplace(ahead.take());
        function = &entry->second;
        if (is_new) *function = {.start = new_constant(), .return_address = new_register()};
        function->results = parse_parameters(Space::local, function->results);
        tokens.take();
        function->parameters = parse_parameters(Space::local, function->parameters);
        tokens.accept(".noreturn");
        if (tokens.accept(";")) return;
        tokens.expect("{");
        function->is_defined = true;
        point_here(function->start);
        parse_body();
    }

    // Statements

    void parse_body() {
        registers.clear(), labels.clear(), register_families.clear(), shared_arrays.clear();
        for (unsigned index = 0; const char *name : SPECIAL_REGISTERS) registers[name] = {index++};
        registers["_"] = new_register();
        registers["WARP_SZ"] = constant(WARP_SIZE);
        parse_scope();
        emit("exit", {});
    }

    // Inline assembly declares registers that hide the compiler's own.
    void parse_scope() {
        scopes.emplace_back();
        while (!tokens.accept("}")) tokens.accept("{") ? parse_scope() : parse_statement();
        scopes.pop_back();
    }

    void parse_statement() {
        std::optional<Operand> guard;
        if (tokens.accept("@")) guard = parse_value();
        std::string word = tokens.take();
        if (word == ".loc") return parse_location();
        if (word == ".pragma") return tokens.skip_past(";");
        if (tokens.accept(":")) return parse_label(word);
        if (word.starts_with(".reg"))
            parse_registers();
        else if (word == ".shared" || word == ".local" || word == ".param")
            parse_variable(word == ".shared" ? Space::shared : Space::local);
        else
            parse_guarded(word, guard);
        tokens.expect(";");
    }

    // As in: 1 43 5, function_name $L__info_string0, inlined_at 2 31 9
    void parse_location() {
        auto parse_line = [&] {
            Line found{unsigned(tokens.take_number()), unsigned(tokens.take_number())};
            tokens.take_number();  // the column
            return found;
        };
        line = parse_line();
        caller = {};
        if (!tokens.accept(",")) return;
        tokens.skip_past("inlined_at");
        caller = parse_line();
    }

    void parse_registers() {
        while (tokens.peek().starts_with('.')) tokens.take();
        do {
            std::string name = tokens.take();
            if (tokens.accept("<")) {
                register_families.insert(name);
                tokens.skip_past(">");
            } else {
                scopes.back()[name] = new_register();
            }
        } while (tokens.accept(","));
    }

    void parse_label(const std::string &name) {
        if (!tokens.accept(".branchtargets")) return point_here(label(name));
        do jump_tables[name].push_back(label(tokens.take()));
        while (tokens.accept(","));
        tokens.expect(";");
    }

    // A guard on a call, or on what waits for other lanes, becomes a branch around it.
    void parse_guarded(const std::string &opcode, std::optional<Operand> guard) {
        bool branches_around = guard && (opcode.starts_with("call") || decode(opcode).flow > Flow::branch);
        if (!branches_around) {
            parse_instruction(opcode);
            module.code.back().guard = guard;
            return;
        }
        Operand after = new_constant();
        guard->negated = !guard->negated;
        emit("bra", {after}).guard = guard;
        parse_instruction(opcode);
        point_here(after);
    }

    void parse_instruction(std::string opcode) {
        std::string name = opcode.substr(0, opcode.find('.'));
        if (name == "call") return parse_call();
        std::vector<Operand> operands;
        if (name == "bra") {
            operands = {label(tokens.take())};
        } else if (name == "brx") {
            operands = {parse_value()};
            tokens.expect(",");
            for (Operand target : jump_tables[tokens.take()]) operands.push_back(target);
        } else if (name == "ret" && function) {
            operands = {function->return_address};
        } else if (name == "ret") {
            opcode = "exit";
        } else {
            bool unpacks = tokens.peek() == "{";
            operands = parse_operands();
            if (name == "mov" && operands.size() > 2) opcode.replace(0, name.size(), unpacks ? "unpack" : "pack");
        }
        emit(opcode, operands);
    }

    // As in: (result), name, (first, second)
    void parse_call() {
        std::vector<Variable *> results = parse_arguments();
        tokens.accept(",");
        std::string name = tokens.take();
        require(functions.contains(name), "the stand-in lacks indirect calls", CUDA_ERROR_INVALID_PTX);
        tokens.accept(",");
        const Function &callee = functions[name];
        emit_copies(callee.parameters, parse_arguments());
        emit("call", {callee.return_address, callee.start});
        emit_copies(results, callee.results);
    }

    std::vector<Variable *> parse_arguments() {
        std::vector<Variable *> list;
        if (!tokens.accept("(")) return list;
        while (!tokens.accept(")"))
            if (!tokens.accept(",")) list.push_back(variables.at(tokens.take()));
        return list;
    }

    void emit_copies(const std::vector<Variable *> &to, const std::vector<Variable *> &from) {
        for (size_t i = 0; i < to.size(); i++)
            emit("pass.b8", {constant(to[i]->address), constant(from.at(i)->address), constant(to[i]->region.size)});
    }

    Instruction &emit(const std::string &opcode, const std::vector<Operand> &operands) {
        return module.code.emplace_back(&decode(opcode), operands, std::nullopt, line, caller);
    }

    // Operands

    std::vector<Operand> parse_operands() {
        std::vector<Operand> operands;
        while (tokens.peek() != ";") {
            if (tokens.accept(",") || tokens.accept("|") || tokens.accept("{") || tokens.accept("}")) continue;
            bool is_address = tokens.accept("[");
            operands.push_back(parse_value());
            if (!is_address) continue;
            operands.push_back(constant(tokens.accept("+") ? tokens.take_number() : 0));
            tokens.expect("]");
        }
        return operands;
    }

    Operand parse_value() {
        if (tokens.at_number()) return constant(tokens.take_number());
        bool negated = tokens.accept("!");
        std::string name = tokens.take();
        if (auto found = variables.find(name); found != variables.end()) {
            if (found->second->region.space == Space::shared) shared_arrays.insert(found->second);
            return constant(found->second->address + (tokens.accept("+") ? tokens.take_number() : 0));
        }
        Operand operand = register_named(name);
        if (!operand.is_constant) module.mentions[operand.index]++;
        operand.negated = negated;
        return operand;
    }

    Operand register_named(const std::string &name) {
        for (auto scope = scopes.rbegin(); scope != scopes.rend(); scope++)
            if (scope->contains(name)) return scope->at(name);
        auto [entry, is_new] = registers.try_emplace(name);
        if (!is_new) return entry->second;
        bool is_declared = register_families.contains(name.substr(0, name.find_last_not_of("0123456789") + 1));
        require(is_declared, "the stand-in lacks " + name, CUDA_ERROR_INVALID_PTX);
        return entry->second = new_register();
    }

    Operand new_register() {
        module.mentions.push_back(0);
        return {unsigned(module.mentions.size() - 1)};
    }

    Operand new_constant(Word value = 0) {
        module.constants.emplace_back().fill(value);
        return {unsigned(module.constants.size() - 1), true};
    }

    Operand constant(Word value) {
        auto [entry, is_new] = constants.try_emplace(value);
        if (is_new) entry->second = new_constant(value);
        return entry->second;
    }

    Operand label(const std::string &name) {
        auto [entry, is_new] = labels.try_emplace(name);
        if (is_new) entry->second = new_constant();
        return entry->second;
    }

    void point_here(Operand label) { module.constants[label.index].fill(module.code.size()); }
};

}  // namespace

Module::Module(std::string_view ptx) { Parser(*this, ptx).parse_module(); }

}  // namespace stand_in
