//! Finds the small faults that a source file could have, and builds them all into it.

use std::ops::Range;

use syn::spanned::Spanned;
use syn::visit::{self, Visit};
use syn::{Arm, Expr, ExprIf, Stmt, UnOp};

/// Operators and methods, and what each is mistaken for.
const SWAPS: &str = "+ -,- +,* +,/ *,% /,+= -=,-= +=,< <=,<= <,> >=,>= >,== !=,!= ==,&& ||,|| &&,\
                     & |,| &,min max,max min,any all,all any,min_by_key max_by_key,\
                     max_by_key min_by_key,is_some_and is_none_or,is_none_or is_some_and";

pub struct Mutant {
    pub id: usize,
    pub line: usize,
    /// Its file, and the change amid its code: `plan/memory.rs: amount [> -> >=] most`.
    pub name: String,
    /// The expression that is replaced, and what by.
    span: Range<usize>,
    replacement: String,
}

/// Numbered from `first_id`, with outer expressions before those in them.
pub fn find(file: &str, source: &str, first_id: usize) -> Vec<Mutant> {
    let mut finder = Finder { file, source, first_id, found: Vec::new() };
    finder.visit_file(&syn::parse_file(source).unwrap());
    finder.found.sort_by_key(|mutant| (mutant.span.start, usize::MAX - mutant.span.end));
    finder.found
}

struct Finder<'a> {
    file: &'a str,
    source: &'a str,
    first_id: usize,
    found: Vec<Mutant>,
}

impl Finder<'_> {
    fn replace(&mut self, whole: &Expr, part: &dyn Spanned, new: &str) {
        let (span, at) = (whole.span().byte_range(), part.span().byte_range());
        let [before, old, after] = [span.start..at.start, at.clone(), at.end..span.end]
            .map(|range| self.source[range].split_whitespace().collect::<Vec<_>>().join(" "));
        let before = &before[before.len().saturating_sub(32)..];
        let change = format!("{before} [{old:.72} -> {new}] {after:.32}");
        self.found.push(Mutant {
            id: self.first_id + self.found.len(),
            line: part.span().start().line,
            name: format!("{}: {}", self.file, change.trim()),
            replacement: [&self.source[span.start..at.start], new, &self.source[at.end..span.end]]
                .concat(),
            span,
        });
    }

    fn swap(&mut self, whole: &Expr, part: &dyn Spanned) {
        let old = &self.source[part.span().byte_range()];
        let mut pairs = SWAPS.split(',').filter_map(|pair| pair.split_once(' '));
        if let Some((_, new)) = pairs.find(|(from, _)| *from == old) {
            self.replace(whole, part, new);
        }
    }
}

/// A `let` cannot be moved out of its condition.
fn binds(condition: &Expr) -> bool {
    match condition {
        Expr::Binary(chain) => binds(&chain.left) || binds(&chain.right),
        other => matches!(other, Expr::Let(_)),
    }
}

impl Visit<'_> for Finder<'_> {
    fn visit_expr(&mut self, expr: &Expr) {
        match expr {
            Expr::Binary(binary) if !binds(expr) => self.swap(expr, &binary.op),
            Expr::MethodCall(call) => self.swap(expr, &call.method),
            Expr::Unary(not) if matches!(not.op, UnOp::Not(_)) => self.replace(expr, &not.op, ""),
            Expr::If(ExprIf { cond, .. }) if !binds(cond) => self.replace(cond, cond, "false"),
            _ => {}
        }
        visit::visit_expr(self, expr);
    }

    fn visit_arm(&mut self, arm: &Arm) {
        if let Some((_, guard)) = &arm.guard {
            self.replace(guard, guard, "false");
        }
        visit::visit_arm(self, arm);
    }

    fn visit_stmt(&mut self, statement: &Stmt) {
        if let Stmt::Expr(
            effect @ (Expr::MethodCall(_) | Expr::Call(_) | Expr::Try(_) | Expr::Assign(_)),
            Some(_),
        ) = statement
        {
            self.replace(effect, effect, "()");
        }
        visit::visit_stmt(self, statement);
    }
}

/// The source with each mutant behind a switch, and the lines that each takes up in it.
pub fn weave(source: &str, mutants: &[Mutant]) -> (String, Vec<(usize, Range<usize>)>) {
    let (mut text, mut copied, mut lines) = (String::new(), 0, Vec::new());
    let mut open: Vec<(&Mutant, usize)> = Vec::new();
    for next in mutants.iter().map(Some).chain([None]) {
        let start = next.map_or(source.len(), |mutant| mutant.span.start);
        while let Some((mutant, first_line)) = open.pop_if(|(mutant, _)| mutant.span.end <= start) {
            text += &source[copied..mutant.span.end];
            text += "\n})\n";
            copied = mutant.span.end;
            lines.push((mutant.id, first_line..text.lines().count() + 1));
        }
        text += &source[copied..start];
        copied = start;
        if let Some(mutant @ Mutant { id, replacement, .. }) = next {
            text += "\n";
            open.push((mutant, text.lines().count() + 1));
            text += &format!("(if crate::is_mutant({id}) {{\n{replacement}\n}} else {{\n");
        }
    }
    (text, lines)
}
