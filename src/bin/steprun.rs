#![no_main]

steprun::entry!(steprun::cli::steprun::main);
