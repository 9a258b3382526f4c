//! OCI layouts and what `docker save` writes.

use std::fs;

use serde_json::{Value, json};

use crate::bench::{Bench, damage};

/// Also unpacks the archive into `saved/`, and returns its `manifest.json`.
fn save_as_docker_does(bench: &Bench) -> Value {
    bench.skopeo_copy("oci:layout:v1 docker-archive:saved.tar:app:v1");
    let manifest = bench
        .sh("mkdir saved; tar -C saved -xf saved.tar; chmod -R u+w saved; cat saved/manifest.json");
    serde_json::from_str(&manifest).unwrap()
}

fn save_again(bench: &Bench, manifest: &Value) {
    fs::write(bench.path("saved/manifest.json"), manifest.to_string()).unwrap();
    bench.sh("tar -C saved -cf saved.tar .");
}

#[test]
fn every_way_to_save_an_image_is_read() {
    let bench = Bench::with_layout();
    save_as_docker_does(&bench);
    bench.skopeo_copy("oci:layout:v1 oci-archive:oci.tar:v1");
    bench.skopeo_copy("--dest-compress-format zstd oci:layout:v1 oci:zstd");
    bench.skopeo_copy("--dest-oci-accept-uncompressed-layers docker-archive:saved.tar oci:plain");
    bench.sh("gzip -1k saved.tar; zstd -q oci.tar; tar --format=posix -C zstd -cf posix.tar .");
    for source in [
        "oci:layout:v1",
        "./zstd",
        "oci:plain",
        "oci-archive:oci.tar:v1",
        "./oci.tar",
        "./oci.tar.zst",
        "./posix.tar",
        "docker-archive:saved.tar",
        "docker-archive:saved.tar.gz:docker.io/library/app:v1",
        "./saved.tar",
        "./saved.tar.gz",
        "./saved",
    ] {
        // Or a form would pass on the image that an earlier one left.
        fs::remove_file(bench.assert_v1(source).path).unwrap();
    }
}

#[test]
fn the_archive_of_docker_25_is_read_by_its_own_manifest() {
    let bench = Bench::with_layout();
    let image = bench.manifest("oci:layout:v1");
    let path =
        |blob: &Value| format!("blobs/{}", blob["digest"].as_str().unwrap().replace(':', "/"));
    let layers: Vec<_> = image["layers"].as_array().unwrap().iter().map(path).collect();
    bench.sh("cp -r layout saved");
    save_again(
        &bench,
        &json!([{"Config": path(&image["config"]), "RepoTags": null, "Layers": layers}]),
    );
    bench.assert_v1("./saved.tar");
}

#[test]
fn an_old_archives_linked_and_compressed_layers_are_read() {
    let bench = Bench::with_layout();
    let mut manifest = save_as_docker_does(&bench);
    let first = manifest[0]["Layers"][0].as_str().unwrap();
    bench.sh(&format!("cd saved; gzip -1n {first}; mkdir id; ln -s ../{first}.gz id/layer.tar"));
    manifest[0]["Layers"][0] = "id/layer.tar".into();
    save_again(&bench, &manifest);
    bench.assert_v1("./saved.tar");
}

#[test]
fn an_unchanged_archive_is_not_opened_again() {
    let bench = Bench::with_layout();
    save_as_docker_does(&bench);
    bench.sh("gzip -1 saved.tar");
    bench.assert_v1("./saved.tar.gz");
    assert!(bench.said().contains("Decompressing"));
    bench.assert_v1("./saved.tar.gz");
    assert_eq!(bench.said(), "");
}

#[test]
fn a_choice_of_images_is_listed() {
    let bench = Bench::with_layout();
    bench.assert_refused("./layout", "Its tags: base, v1");
    bench.assert_refused("oci:layout:v2", "no tag \"v2\". Its tags: base, v1");
    bench.assert_refused("oci:first", "index.json");
    bench.skopeo_copy("oci:layout:v1 dir:directory");
    bench.assert_refused("./directory", "`dir:` format");

    let image = save_as_docker_does(&bench)[0].clone();
    let other = json!({"Config": "absent", "RepoTags": ["other:1"], "Layers": []});
    save_again(&bench, &json!([other, image]));
    bench.assert_refused("./saved.tar", "Its names: other:1, docker.io/library/app:v1");
    bench.assert_refused("docker-archive:saved.tar:app:v2", "no image app:v2");
    bench.assert_v1("docker-archive:saved.tar:app:v1");
}

#[test]
fn damage_is_refused_by_name() {
    let bench = Bench::with_layout();
    save_as_docker_does(&bench);
    bench
        .sh("head -c 100000 saved.tar > cut.tar; gzip -1c saved.tar | head -c 900000 > cut.tar.gz");
    bench.assert_refused("./cut.tar", "cut short");
    bench.assert_refused("./cut.tar.gz", "cut short");
    damage(&bench.path("saved.tar"));
    bench.assert_refused("./saved.tar", "wrong digest");

    let blob = |digest: &str| bench.path(&format!("layout/blobs/sha256/{}", &digest[7..]));
    let layer = blob(&bench.first_layer());
    damage(&layer);
    bench.assert_refused("oci:layout:v1", "wrong digest");
    fs::write(&layer, "short").unwrap();
    bench.assert_refused("oci:layout:v1", "cut short");
    damage(&blob(bench.manifest("oci:layout:v1")["config"]["digest"].as_str().unwrap()));
    bench.assert_refused("oci:layout:v1", "wrong digest");
}

#[test]
fn no_name_or_link_leads_outside() {
    let bench = Bench::with_layout();
    let mut manifest = save_as_docker_does(&bench);
    // Each of these leads to the right content, so only the check on paths can refuse it.
    bench.sh(
        "ln -s ../first.tar saved/up; ln -s $PWD/first.tar saved/absolute; ln -s loop saved/loop",
    );
    let absolute = bench.path("first.tar");
    for path in ["../first.tar", absolute.to_str().unwrap(), "up", "absolute"] {
        manifest[0]["Layers"][0] = path.into();
        save_again(&bench, &manifest);
        bench.assert_refused("./saved", "leads outside");
        bench.assert_refused("./saved.tar", "leads outside");
    }
    manifest[0]["Layers"][0] = "loop".into();
    save_again(&bench, &manifest);
    bench.assert_refused("./saved.tar", "form a loop");

    let index = json!({"manifests": [{"digest": "sha256:../../../first.tar", "size": 1}]});
    fs::write(bench.path("layout/index.json"), index.to_string()).unwrap();
    bench.assert_refused("./layout", "is not a digest");
}

#[test]
fn the_limit_holds_for_layers_and_for_a_compressed_archive() {
    let mut bench = Bench::with_layout();
    save_as_docker_does(&bench);
    bench.sh("gzip -1k saved.tar");
    bench.assert_v1("oci:layout:v1");
    bench.options.max_unpacked_bytes = Some(fs::metadata("/bin/busybox").unwrap().len() - 1);
    for source in ["oci:layout:v1", "./saved.tar", "./saved.tar.gz"] {
        bench.assert_refused(source, "past the limit");
        bench.assert_refused(source, "--max-unpacked");
    }
}
