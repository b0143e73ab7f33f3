import pytest

from tubeflow.errors import DatasetError
from tubeflow.storage.person_box_import import read_person_boxes

HEADER = "video,frame,x1,y1,x2,y2"


@pytest.fixture
def read_text(tmp_path):
    def read_text(text, name="boxes.csv", video_names=("a.mp4",)):
        (tmp_path / name).write_text(text)
        return read_person_boxes(tmp_path / name, video_names)

    return read_text


def test_mot_tracks_keep_their_ids_and_match_a_sole_video(read_text):
    text = "2,7,11,21,30,40,0.5,-1,-1,-1\n1,9,1,1,30,40,0.25,-1,-1,-1\n1,-1,5,5,9,9,0.1,-1,-1,-1\n"
    people = read_text(text, "tracks.txt")["a.mp4"]
    assert (people.frames.tolist(), people.actor_ids.tolist()) == ([0, 1], [9, 7])
    assert people.boxes.tolist() == [[0, 0, 30, 40], [10, 20, 40, 60]]
    assert people.scores.tolist() == [0.25, 0.5]
    with pytest.raises(DatasetError, match="No video name matches"):
        read_text(text, "tracks.txt", ["a.mp4", "b.mp4"])


def test_mot_detections_have_no_ids(read_text):
    assert read_text("1,-1,1,1,30,40,0.5\n", "det.txt")["a.mp4"].actor_ids is None


def test_mot_ground_truth_keeps_only_people(read_text):
    text = "1,1,1,1,30,40,1,1,0.5\n1,2,1,1,30,40,0,7,1\n1,3,1,1,30,40,0,3,1\n"
    people = read_text(text, "gt.txt")["a.mp4"]
    assert (people.actor_ids.tolist(), people.scores.tolist()) == ([1, 2], [1, 1])


def test_directory_of_mot_files_matches_videos_by_name(tmp_path):
    for name in ("cam_1", "cam_2"):
        (tmp_path / f"{name}.txt").write_text(f"1,{name[-1]},1,1,30,40,1,-1,-1,-1\n")
    videos = read_person_boxes(tmp_path, ["day/cam_2.mp4", "other.mp4"])
    assert {name: people.actor_ids.tolist() for name, people in videos.items()} == {
        "day/cam_2.mp4": [2]
    }


def test_other_object_classes_are_dropped(read_text):
    text = f"{HEADER},class,conf\na,0,0,0,9,9,person,0.5\na,0,20,0,29,9,car,1\nb,0,0,0,9,9,car,1\n"
    videos = read_text(text, video_names=["a.mp4", "b.mp4"])
    assert (videos["a.mp4"].scores.tolist(), len(videos["b.mp4"])) == ([0.5], 0)
    with pytest.raises(DatasetError, match="several numeric classes"):
        read_text(text.replace("person", "0").replace("car", "2"))


@pytest.mark.parametrize("id_column", ["actor_id", "tube_id"])
def test_action_labels_of_one_person_give_one_box(read_text, id_column):
    text = f"{HEADER},label,score,{id_column}\na,0,0,0,9,9,walk,0.5,x\na,0,0,0,9,9,wave,0.75,x\n"
    assert read_text(text)["a.mp4"].scores.tolist() == [0.75]


def test_repeated_actor_id_raises_dataset_error(read_text):
    with pytest.raises(DatasetError, match="row 3: this actor_id has two boxes"):
        read_text(f"{HEADER},track_id\na,0,0,0,9,9,4\na,0,20,0,29,9,4\n")


def test_digest_depends_only_on_the_videos_own_boxes(read_text):
    texts = ["a,0,0,0,9,9\n", "a,0,0,0,9,9\nb,0,0,0,9,9\n", "a,0,0,0,9,8\n"]
    digests = [read_text(f"{HEADER}\n{text}")["a.mp4"].compute_digest() for text in texts]
    assert digests[0] == digests[1] != digests[2]
