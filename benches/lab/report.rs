//! Prints the figures that come in on standard input, a line of JSON each.

use crate::figure::{Figure, short};

pub fn print(format: &str) {
    // The harness prints lines of its own.
    let lines = std::io::stdin().lines().map(Result::unwrap).filter(|line| line.starts_with('{'));
    let figures: Vec<Figure> = lines.map(|line| serde_json::from_str(&line).unwrap()).collect();
    match format {
        "json" => println!("{:#}", serde_json::json!(figures)),
        "plot" => plot(&figures),
        _ => {
            for Figure { name, value, bound, target, met, detail } in figures {
                let verdict = if met { "met" } else { "MISSED" };
                println!("{name}: {} ({bound} {target}: {verdict}); {detail}", short(value));
            }
        }
    }
}

/// A script for gnuplot: by what factor each figure beats its target.
fn plot(figures: &[Figure]) {
    let shown: Vec<_> = figures.iter().filter(|figure| figure.target > 0.0 && figure.value > 0.0).collect();
    println!("$margins << END");
    for Figure { name, value, bound, target, met, .. } in &shown {
        let margin = if bound == "at least" { value / target } else { target / value };
        println!("\"{name}\" {margin} {}", if *met { "0x2a7f62" } else { "0xc0392b" });
    }
    println!(
        "END
        set terminal svg size 960,{} font 'sans,12' noenhanced background 'white'
        set logscale x 2; set grid xtics; set border 1; set tics nomirror; unset key; set style fill solid
        set yrange [{}:-1]; set xlabel 'Times better than the target'
        plot $margins using 2:0:(1):2:($0-.35):($0+.35):3:ytic(1) with boxxyerror linecolor rgb variable",
        70 + 22 * shown.len(),
        shown.len()
    );
}
