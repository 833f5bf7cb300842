mod models;
mod random;
