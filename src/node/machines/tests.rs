//! Both providers against scripted replies on loopback.

use reqsign_core::StaticEnv;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

use super::*;

fn http(status: u16, body: &str) -> String {
    format!("HTTP/1.1 {status} X\r\nConnection: close\r\nLocation: /\r\nContent-Length: {}\r\n\r\n{body}", body.len())
}

/// A provider whose calls get these replies in turn. An empty one is never sent.
async fn scripted(aws: bool, replies: &[String]) -> Provider {
    let (listener, replies) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), replies.to_vec());
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        for reply in replies {
            let (mut stream, _) = listener.accept().await.unwrap();
            assert!(stream.read(&mut [0; 4096]).await.unwrap() > 0);
            if reply.is_empty() {
                tokio::time::pause();
                std::future::pending::<()>().await;
            }
            stream.write_all(reply.as_bytes()).await.unwrap();
        }
    });
    if !aws {
        return Provider::Inventory(Inventory {
            http: Http::new().unwrap(),
            url,
            prefix: "aws://".into(),
            token_file: None,
        });
    }
    let variables = [
        ("AWS_REGION", "eu-west-1"),
        ("AWS_ENDPOINT_URL", &url),
        ("AWS_ACCESS_KEY_ID", "a"),
        ("AWS_SECRET_ACCESS_KEY", "b"),
        ("AWS_EC2_METADATA_DISABLED", "true"),
    ];
    let envs = variables.map(|(name, value)| (name.to_owned(), value.to_owned())).into();
    Provider::Ec2(Ec2::new(Http::new().unwrap(), StaticEnv { home_dir: None, envs }).unwrap())
}

const ID: &str = "aws:///eu-west-1a/i-0123456789abcdef0";
const NAME: &str = "ip-10-0-0-7.eu-west-1.compute.internal";

fn node(name: &str, id: &str) -> NodeFacts {
    NodeFacts { name: name.into(), provider_id: (!id.is_empty()).then(|| id.into()), ..Default::default() }
}

fn ec2_error(status: u16, code: &str) -> String {
    http(
        status,
        &format!("<Response><Errors><Error><Code>{code}</Code><Message>no</Message></Error></Errors></Response>"),
    )
}

fn ec2_states(states: &[&str]) -> String {
    let items: String = states.iter().map(|state| format!("<item><instancesSet><item><instanceState><name>{state}</name></instanceState></item></instancesSet></item>")).collect();
    http(
        200,
        &format!("<DescribeInstancesResponse><reservationSet>{items}</reservationSet></DescribeInstancesResponse>"),
    )
}

#[tokio::test]
async fn no_fault_means_gone_and_both_errors_are_told() {
    let whole = ec2_states(&[]);
    let faults = [
        http(404, ""),
        http(404, r#"{"state":"gone"}"#),
        http(429, "slow down"),
        http(302, ""),
        http(200, ""),
        http(200, "{}"),
        http(200, r#"["gone"]"#),
        http(200, r#"{"state":"unknown"}"#),
        http(200, r#"{"state":"gone""#),
        http(200, "<html><body>Sign in</body></html>"),
        http(200, "<DescribeInstancesResponse/>"),
        http(200, "<DescribeInstancesResponse><reservationSet>"),
        http(200, "<DescribeInstancesResponse><reservationSet/><nextToken>t</nextToken></DescribeInstancesResponse>"),
        whole[..whole.len() - 5].into(),
        ec2_states(&["hibernating"]),
        ec2_error(503, "RequestLimitExceeded"),
        ec2_error(401, "AuthFailure"),
        ec2_error(400, "InvalidInstanceID.Malformed"),
        ec2_error(500, "InvalidInstanceID.NotFound"),
        "nonsense".into(),
    ];
    for aws in [true, false] {
        for fault in &faults {
            let answer = scripted(aws, &[fault.clone(), fault.clone()]).await.look_up(&node(NAME, ID)).await;
            assert!(
                answer
                    .as_ref()
                    .is_err_and(|errors| errors.starts_with("by providerID: ") && errors.contains("; by name: ")),
                "{fault}: {answer:?}"
            );
        }
    }
}

#[tokio::test]
async fn silence_is_an_error() {
    let answer = scripted(false, &[String::new()]).await.ask(Key::Id(ID)).await;
    assert_eq!(answer, Err("by providerID: no answer within 10s".into()));
}

#[tokio::test]
async fn name_is_asked_only_when_the_id_fails_and_counts_only_if_ec2_could_know_it() {
    let throttled = || ec2_error(503, "RequestLimitExceeded");
    for (name, id, replies, expected) in [
        (NAME, ID, vec![ec2_error(400, "InvalidInstanceID.NotFound")], Some(Machine::Gone)),
        (NAME, ID, vec![ec2_states(&["stopped"]), ec2_states(&[])], Some(Machine::Stopped)),
        (NAME, ID, vec![throttled(), ec2_states(&[])], Some(Machine::Gone)),
        (NAME, "", vec![ec2_states(&["terminated", "running"])], Some(Machine::Running)),
        ("i-0123456789abcdef0", "", vec![ec2_states(&["terminated"])], Some(Machine::Gone)),
        ("shop-17", ID, vec![throttled(), ec2_states(&[])], None),
        ("ip-10-0-0-7", "", vec![ec2_states(&[])], None),
        ("ip-10-0-0-7.us-west-2.compute.internal", "", vec![ec2_states(&[])], None),
    ] {
        assert_eq!(scripted(true, &replies).await.look_up(&node(name, id)).await.ok(), expected, "{name} {replies:?}");
    }
}

#[tokio::test]
async fn others_nodes_and_edge_nodes_without_an_id_are_not_asked_about() {
    let provider = scripted(true, &[]).await;
    let others = [
        "gce://p/z/n",
        "aws:///us-east-1a/i-0123456789abcdef0",
        "aws:///eu-west-10a/i-0123456789abcdef0",
        "aws:///eu-west-1a/1/fargate-ip-10",
    ];
    assert!(others.iter().all(|id| !provider.answers_for(&node(NAME, id))));
    assert!([ID, "aws:///i-01234567", ""].iter().all(|id| provider.answers_for(&node(NAME, id))));
    assert!(!provider.answers_for(&NodeFacts { edge: true, ..node(NAME, "") }));
}
