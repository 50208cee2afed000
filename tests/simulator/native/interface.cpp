// The library's entry points, for interface.py.

#include "multiprocessor.h"
#include "parsing.h"

extern "C" {

Code* parse_code(const char* listing) { return new Code(parsing::parse(listing)); }

void free_code(Code* code) { delete code; }

void run_code(const Code* code, const Launch* launch, Report* report) {
    try {
        Multiprocessor(*code, *launch, *report).run();
    } catch (const Fault& fault) {
        snprintf(report->fault, sizeof report->fault, "%s", fault.what.c_str());
    }
}
}
