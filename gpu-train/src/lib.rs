//! Train models within a memory budget.
