//! The program that placeholder pods run, and the flags that say how those get it.

use gpuclaim_model::Rules;

#[derive(clap::Args)]
#[group(id = "placeholders")]
pub struct Args {
    /// Do nothing until told to stop, as a placeholder pod does
    #[arg(long)]
    pub placeholder: bool,
    /// This program's image, for placeholder pods
    #[arg(long, value_name = "IMAGE", default_value_t = Rules::default().placeholder_image)]
    placeholder_image: String,
    /// A Secret with which that image is pulled; may be repeated
    #[arg(long, value_name = "NAME", value_parser = gpuclaim_service::flags::object_name)]
    placeholder_pull_secret: Vec<String>,
}

impl Args {
    pub fn added_to(&self, rules: Rules) -> Rules {
        Rules {
            placeholder_image: self.placeholder_image.clone(),
            image_pull_secrets: self.placeholder_pull_secret.clone(),
            ..rules
        }
    }
}

/// A container's first process ignores signals that it has no handler for, and an owner would wait for its grace.
pub async fn run() -> std::io::Result<()> {
    gpuclaim_service::cancelled_by_signals()?.cancelled().await;
    Ok(())
}
